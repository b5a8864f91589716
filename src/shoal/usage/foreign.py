"""The options of transformers, TRL, peft, Axolotl and Megatron, and what Shoal has in their place.

A row has their names, and then answers, of which a command gives the first whose options it has.
A name may end in *, and an answer writes an option as {key} or {key=value}. These are hints and
not aliases, because few options mean exactly the same in two tools.
"""

import re

NAMED = re.compile(r"\{([\w.]+)(?:=([^}]+))?\}")

_NO_LORA = "LoRA is for the recipes lm and gpt."
_NO_QLORA = "quantized bases, as in QLoRA, are for the recipe lm."
_OWN_SHAPE = "lm takes the model's shape from the config.json of {init_from} or {architecture}."

# For an option, or a group of them, that only another recipe has.
ELSEWHERE = {"model": _OWN_SHAPE, "lora": _NO_LORA, "quantize": _NO_QLORA}

# fmt: off
FOREIGN: tuple[tuple[str, ...], ...] = (
    # The model and the data
    ("model_name_or_path model_name model base_model pretrained_checkpoint finetune",
     "{init_from}", "a run or a model comes first, without an option's name."),
    ("model_revision revision_of_model", "add it to the name, as in {init_from=NAME@REVISION}."),
    ("lora_model_dir", "{init_from} also takes an adapter of peft."),
    ("base_model_config config_name random_init_weights",
     "{architecture} names a config to train from its start."),
    ("trust_remote_code", "Shoal never runs a model's own code; leave it out."),
    ("tokenizer_name tokenizer_config tokenizer_model tokenizer_type vocab_file merge_file "
     "processing_class", "{tokenizer}"),
    ("chat_template_path chat_template_jinja", "{chat_template}"),
    ("tokens special_tokens trainable_token_indices", "{add_tokens}"),
    ("eos_token pad_token",
     "the tokens that end a text come from {tokenizer} and {chat_template}; leave it out."),
    ("chat_template_kwargs", "each record may have that field, for the {chat_template}."),
    ("dataset_name dataset_config dataset_train_split datasets dataset pretraining_dataset",
     "give {data} files or a folder, or a data set of the hub as {data=hf://NAME:SPLIT}."),
    ("train_dataset train_file data_files data_dir data_path train_data_path", "{data}"),
    ("eval_dataset validation_file valid_data_path test_datasets dataset_test_split",
     "{val_data}"),
    ("test_file test_data_path", "{test_data}"),
    ("val_set_size test_split_size", "{val_share}"),
    ("split", "give {val_share} and {test_share}, as shares of the data."),
    ("eval_iters max_eval_samples", "{val_limit} is the most samples that are held out."),
    ("dataset_text_field text_column_name json_keys", "{text_field}"),
    ("max_length max_seq_length max_seq_len sequence_len seq_length block_size", "{seq_len}",
     "{max_tokens} is the most tokens to add to the prompt."),
    ("max_prompt_length truncation_mode",
     "a chat is cut at its end to {seq_len} tokens, or left out with {drop_long}."),
    ("sample_packing eval_packing eval_sample_packing packing_strategy padding_free packing "
     "pad_to_sequence_len pad_to_multiple_of group_by_length",
     "text fills samples of {seq_len} tokens, and chats are packed by default; leave it out."),
    ("completion_only_loss assistant_only_loss train_on_inputs roles_to_train",
     "in a chat, only the assistant's turns are learned; to learn all of a text, give it in the "
     "field that {text_field} names."),
    ("dataset_num_proc dataset_processes dataset_prepared_path dataloader_* num_workers "
     "remove_unused_columns data_cache_path",
     "Shoal prepares {data} once, and keeps the result in SHOAL_CACHE; leave it out."),
    ("data_seed shuffle_dataset", "samples are always shuffled, in an order that {seed} sets."),
    # The length and the batch
    ("num_train_epochs num_epochs", "{epochs}"),
    ("max_steps train_iters", "{steps}"),
    ("train_samples", "give {steps}, which is that number over {batch}."),
    ("global_batch_size batch_size train_batch_size", "{batch}", "{micro_batch}"),
    ("per_device_train_batch_size micro_batch_size",
     "{micro_batch} is the samples in one forward pass of a process, and {batch} those in a whole "
     "step, over all processes.", "{micro_batch}"),
    ("gradient_accumulation_steps grad_accum",
     "set {batch} to the samples in a whole step: the batch of a device × the accumulation steps × "
     "the devices. Shoal accumulates gradients over micro-batches of {micro_batch} samples."),
    ("per_device_eval_batch_size eval_batch_size", "{micro_batch} holds for evaluations too."),
    ("auto_find_batch_size", "without {micro_batch}, Shoal chooses one that fits; leave it out."),
    # The optimizer
    ("learning_rate", "{optim.lr}"),
    ("lr_scheduler_type lr_scheduler lr_decay_style", "{optim.schedule}"),
    ("warmup_steps lr_warmup_iters", "{optim.warmup}"),
    ("warmup_ratio lr_warmup_fraction", "give {optim.warmup}, which counts steps and is no share."),
    ("cosine_min_lr_ratio", "{optim.final_ratio}"),
    ("min_lr lr_scheduler_kwargs",
     "{optim.final_ratio} is the last learning rate as a share of {optim.lr}."),
    ("lr_decay_iters lr_wsd_decay_iters",
     "the schedule lasts for {steps}, and wsd decays over their last {optim.decay_share}."),
    ("optim optimizer optim_args", "{optim.name} is adamw or muon."),
    ("weight_decay", "{optim.weight_decay}"),
    ("adam_beta1", "{optim.beta1}"),
    ("adam_beta2", "{optim.beta2}"),
    ("adam_epsilon adam_eps", "{optim.eps}"),
    ("max_grad_norm clip_grad", "{optim.clip}"),
    # Adapters and quantized bases
    ("use_peft peft_config adapter lora",
     "{lora.rank} turns LoRA on, and with {quantize=nf4} it is QLoRA.",
     "{lora.rank} turns LoRA on.", _NO_LORA),
    ("lora_r r", "{lora.rank}", _NO_LORA),
    ("lora_alpha", "{lora.alpha}", _NO_LORA),
    ("lora_target_modules target_modules lora_target_parameters target_parameters "
     "lora_target_linear",
     "{lora.targets} takes kinds of layers: attention, experts and mlp, and by default all three.",
     _NO_LORA),
    ("lora_modules_to_save modules_to_save", "{train} names parameters that learn in full."),
    ("lora_dropout", "the adapters of {lora.rank} have no dropout; leave it out.", _NO_LORA),
    ("use_rslora peft_use_rslora",
     "for the scale of rsLoRA, multiply {lora.alpha} by the square root of the rank.", _NO_LORA),
    ("use_dora peft_use_dora init_lora_weights loftq_config loraplus_* lora_bias "
     "exclude_modules layers_to_transform rank_pattern alpha_pattern",
     "{lora.rank} trains plain LoRA, and Shoal has none of its variants; leave it out.", _NO_LORA),
    ("load_in_4bit qlora bnb_* use_bnb_nested_quant quantization_config",
     "for QLoRA, give {quantize=nf4} and {lora.rank}.", _NO_QLORA),
    ("load_in_8bit", "Shoal has no int8; give {quantize=fp8} and {lora.rank}.", _NO_QLORA),
    # Preferences, rewards and teachers
    ("rl loss_type",
     "the data decides the loss: chats train by SFT, chosen and rejected answers by DPO's sigmoid "
     "loss, and prompts with {reward} by GRPO."),
    ("beta rl_beta", "it is {dpo.beta} for DPO, and {grpo.kl} for GRPO."),
    ("reward_funcs", "{reward}"),
    ("reward_weights", "the functions of {reward} add up; scale each one's result in its code."),
    ("num_generations num_return_sequences", "{grpo.group}", "{samples}"),
    ("max_completion_length max_new_tokens", "{grpo.max_tokens}", "{max_tokens}"),
    ("num_iterations", "{grpo.updates}"),
    ("epsilon epsilon_high", "{grpo.clip} is the range of GRPO's ratio, on both sides."),
    ("importance_sampling_level", "{grpo.ratio}"),
    ("generation_batch_size steps_per_generation",
     "a step answers {batch} prompts, and a process generates {grpo.batch} answers at once."),
    ("use_vllm vllm_*", "the model that learns writes the answers for {reward}; leave it out."),
    ("top_p min_p repetition_penalty generation_kwargs",
     "GRPO draws from the whole vocabulary, at {grpo.temperature}."),
    ("do_sample", "{temperature=0} takes the likeliest token, and a higher one samples."),
    ("teacher_model_name_or_path", "{teacher}"),
    ("disable_dropout", "{noise=False}"),
    # Precision and memory
    ("bf16 bf16_full_eval bfloat16", "{precision=bf16}", "{dtype=bf16}"),
    ("fp16 fp16_full_eval float16", "{precision=fp16}", "{dtype=fp16}"),
    ("dtype torch_dtype mixed_precision tf32", "{precision}", "{dtype}"),
    ("initial_loss_scale", "{loss_scale}"),
    ("gradient_checkpointing gradient_checkpointing_* activation_checkpointing "
     "activation_checkpointing_* recompute_activations recompute_granularity recompute_*",
     "{recompute=blocks}"),
    ("moe_layer_recompute", "{recompute=experts}"),
    ("activation_offloading", "{offload=activations}"),
    ("optimizer_cpu_offload", "{offload=optimizer}"),
    ("torch_compile torch_compile_*", "{compile}"),
    ("attn_implementation flash_attention sdp_attention use_flash_attn use_liger_kernel "
     "liger_* attention_backend moe_grouped_gemm moe_token_dispatcher_type transformer_impl",
     "Shoal chooses the kernels for {device} itself; leave it out."),
    ("use_cpu no_cuda", "{device=cpu}"),
    # Processes
    ("num_processes nproc_per_node", "{nproc}"),
    ("nnodes num_machines node_rank master_addr master_port",
     "on several machines, start Shoal with torchrun, and give that to torchrun."),
    ("fsdp fsdp_* deepspeed use_distributed_optimizer zero_stage",
     "{layout=fsdp=N} shards weights, gradients and optimizer state over N processes, as ZeRO "
     "does; see also {sharding_stage} and {offload}."),
    ("data_parallel_size dp", "{layout=dp=N}"),
    ("tensor_model_parallel_size tensor_parallel_size tp", "{layout=tp=N}"),
    ("pipeline_model_parallel_size pipeline_parallel_size pp", "{layout=pp=N}"),
    ("expert_model_parallel_size expert_parallel_size ep", "{layout=ep=N}"),
    ("context_parallel_size sequence_parallel_degree cp", "{layout=cp=N}"),
    ("sequence_parallel", "Shoal's tp leaves sequences whole; {layout=cp=N} splits them."),
    ("device_map parallelism_config accelerator_config", "{layout} splits a model over devices."),
    ("num_layers_per_virtual_pipeline_stage", "{pipeline_schedule=interleaved}"),
    ("overlap_grad_reduce overlap_param_gather ddp_*",
     "{layout} is all that Shoal needs to know; leave it out."),
    ("ddp_timeout distributed_timeout_minutes", "give {timeout}, in seconds."),
    # Checkpoints, evaluation and logs
    ("output_dir save output_prefix output", "{out}"),
    ("resume_from_checkpoint auto_resume_from_checkpoints load overwrite_output_dir",
     "the same command resumes the run in {out}, and {branch_from} starts a new one from any "
     "checkpoint."),
    ("save_steps save_interval", "{checkpoint_every}"),
    ("save_strategy saves_per_epoch", "give {checkpoint_every}, in steps; 0 saves just the last."),
    ("save_total_limit", "{keep_checkpoints}"),
    ("eval_steps eval_interval", "{eval_every}"),
    ("eval_strategy evaluation_strategy evals_per_epoch do_eval eval_on_start",
     "every run is evaluated; {eval_every} is the number of steps in between."),
    ("load_best_model_at_end metric_for_best_model greater_is_better",
     "{keep_best} keeps the checkpoint with the best evaluation, and other commands then take it."),
    ("early_stopping_patience early_stopping", "{patience}"),
    ("exit_duration_in_mins", "give {time_limit}, in seconds."),
    ("exit_interval", "{stop_at} saves and leaves after that step."),
    ("profiler_steps use_pytorch_profiler", "{profile}"),
    ("report_to", "{track}"),
    ("wandb_project wandb_* project",
     "give {track=wandb}, and set wandb's own variables, such as WANDB_PROJECT."),
    ("mlflow_*",
     "give {track=mlflow}, and set MLflow's own variables, such as MLFLOW_TRACKING_URI."),
    ("run_name wandb_name wandb_exp_name mlflow_run_name", "a run is named for its folder, {out}."),
    ("logging_steps logging_* log_* tensorboard_dir use_tensorboard",
     "every step is written to metrics.jsonl and tensorboard/ in {out}; leave it out."),
    ("args training_args", "give each option by its own name, such as {optim.lr} or {epochs}."),
    ("callbacks", "in Python, shoal.train takes on_metrics; for early stopping, give {patience}."),
    ("push_to_hub hub_*", "write the model with shoal export, and upload it with hf upload."),
    ("do_train do_predict local_rank use_cache disable_tqdm save_only_model save_safetensors "
     "low_cpu_mem_usage average_tokens_across_devices full_determinism model_type task_type "
     "lora_task_type use_mcore_models model_init_kwargs dataset_kwargs eval_accumulation_steps "
     "prediction_loss_only label_names save_on_each_node skip_memory_metrics strict",
     "Shoal does not need it; leave it out."),
    ("label_smoothing label_smoothing_factor neftune_noise_alpha sync_ref_model ref_model_* "
     "scale_rewards mask_truncated_completions precompute_ref_log_probs dataset_streaming "
     "streaming reward_model_name_or_path entropy_* rampup_batch_size",
     "Shoal has nothing like it; leave it out."),
    # The model's shape
    ("num_layers num_hidden_layers", "{model.layers}", _OWN_SHAPE),
    ("hidden_size", "{model.hidden}", _OWN_SHAPE),
    ("num_attention_heads", "{model.heads}", _OWN_SHAPE),
    ("num_query_groups group_query_attention num_key_value_heads", "{model.kv_heads}", _OWN_SHAPE),
    ("kv_channels head_dim", "{model.head_size}", _OWN_SHAPE),
    ("ffn_hidden_size moe_ffn_hidden_size intermediate_size moe_intermediate_size",
     "{model.expert_hidden}", "{model.ffn_hidden}", _OWN_SHAPE),
    ("max_position_embeddings", "{model.positions}", _OWN_SHAPE),
    ("swiglu normalization position_embedding_type disable_bias_linear",
     "{model.style=llama} has SwiGLU, RMSNorm and rotary positions, and {model.style=gpt2} has "
     "GELU, LayerNorm and learned positions.", _OWN_SHAPE),
    ("rotary_base rope_theta", "{model.rope_base}", _OWN_SHAPE),
    ("qk_layernorm", "{model.qk_norm}", _OWN_SHAPE),
    ("norm_epsilon rms_norm_eps", "{model.norm_eps}", _OWN_SHAPE),
    ("init_method_std initializer_range", "{model.init_std}", _OWN_SHAPE),
    ("untie_embeddings_and_output_weights", "{model.tie_embeddings=False}", _OWN_SHAPE),
    ("tie_word_embeddings", "{model.tie_embeddings}", _OWN_SHAPE),
    ("hidden_dropout attention_dropout", "{model.dropout}", _OWN_SHAPE),
    ("num_experts num_local_experts", "{model.experts}", _OWN_SHAPE),
    ("moe_router_topk num_experts_per_tok", "{model.top_k}", _OWN_SHAPE),
    ("moe_router_score_function moe_router_load_balancing_type", "{model.gate}", _OWN_SHAPE),
    ("moe_expert_capacity_factor", "{model.capacity_factor}"),
    ("moe_aux_loss_coeff router_aux_loss_coef", "{model.balance_loss}", "{balance_loss}"),
    ("moe_z_loss_coeff", "{model.z_loss}"),
    ("moe_shared_expert_intermediate_size",
     "give {model.shared_experts}, each of which is {model.expert_hidden} wide.", _OWN_SHAPE),
    ("mtp_num_layers", "{model.mtp_depth}"),
)
# fmt: on
