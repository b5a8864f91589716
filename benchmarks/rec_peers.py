"""RecTools' SASRec on a log with each user's last event held out, until it reaches a target.

It needs RecTools and not Shoal, so it may run in an environment of its own. After each epoch it
prints a line of JSON, with the processor seconds that training alone has taken so far.
"""

import argparse
import json
import time
from typing import Any

import numpy as np
import pandas
import torch
from pytorch_lightning import Callback, Trainer, seed_everything
from rectools.dataset import Dataset
from rectools.models import SASRecModel

TOP, USERS_AT_ONCE = 10, 2048


class Judge(Callback):
    def __init__(self, log: pandas.DataFrame, goal: list[float]) -> None:
        self.goal, self.seconds, self.began = goal, 0.0, 0.0
        self.histories = log.groupby("user_id").item_id.agg(list)

    def on_train_epoch_start(self, *_: object) -> None:
        self.began = time.process_time()

    def on_train_epoch_end(self, trainer: Trainer, module: torch.nn.Module) -> None:
        self.seconds += time.process_time() - self.began
        ranks = self.ranks(module.eval().torch_model, module.data_preparator)
        module.train()
        hits, gains = ranks < TOP, 1 / np.log2(ranks + 2)
        hr, ndcg = float(hits.mean()), float((hits * gains).mean())
        print(json.dumps({"seconds": self.seconds, "hr": hr, "ndcg": ndcg}), flush=True)
        trainer.should_stop = hr >= self.goal[0] and ndcg >= self.goal[1]

    @torch.no_grad()
    def ranks(self, network: torch.nn.Module, preparator: Any) -> np.ndarray:
        numbers = preparator.item_id_map.to_internal.to_dict()
        vectors, length, found = (
            network.item_model.get_all_embeddings(),
            preparator.session_max_len,
            [],
        )
        by_angle = network.similarity_module.distance.value == "cosine"
        scored = torch.nn.functional.normalize(vectors) if by_angle else vectors
        for start in range(0, len(self.histories), USERS_AT_ONCE):
            some = [[numbers.get(i, 0) for i in h] for h in self.histories[start:][:USERS_AT_ONCE]]
            x = torch.tensor([([0] * length + each[:-1])[-length:] for each in some])
            scores = network.encode_sessions({"x": x}, vectors)[:, -1] @ scored.T
            rows = np.arange(len(some))
            scores[
                rows.repeat([len(h) - 1 for h in some]), [i for h in some for i in h[:-1]]
            ] = -np.inf
            scores[:, 0] = -np.inf
            own = scores[rows, [each[-1] for each in some]]
            found.append((scores > own[:, None]).sum(1).numpy())
        return np.concatenate(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events", help="a CSV file with user, item and time")
    parser.add_argument("--goal", type=float, nargs=2, default=[0.080, 0.045], help="HR and NDCG")
    parser.add_argument("--epochs", type=int, default=30, help="at most")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--settings", type=json.loads, default={}, help="of SASRecModel, as JSON")
    options = parser.parse_args()
    seed_everything(options.seed, verbose=False)
    log = pandas.read_csv(options.events).sort_values(["user", "time"], kind="stable")
    log = log.rename(columns={"user": "user_id", "item": "item_id"})
    log = log.assign(datetime=pandas.to_datetime(log.time, unit="s"), weight=1.0)
    known = log[log.duplicated("user_id", keep="last")]

    def trainer() -> Trainer:
        quiet = dict.fromkeys(
            ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
        )
        judge = Judge(log, options.goal)
        return Trainer(accelerator="cpu", max_epochs=options.epochs, callbacks=[judge], **quiet)

    model = SASRecModel(**options.settings, get_trainer_func=trainer)
    model.fit(Dataset.construct(known[["user_id", "item_id", "datetime", "weight"]]))


if __name__ == "__main__":
    main()
