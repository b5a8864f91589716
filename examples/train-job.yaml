apiVersion: v1
kind: Service
metadata:
  name: shoal
spec:
  clusterIP: None
  # The first pod's name must resolve while the pods are still starting.
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: shoal
---
apiVersion: batch/v1
kind: Job
metadata:
  name: shoal
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 20
  # A new pod waits until the one with its index has saved and gone.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
  template:
    spec:
      subdomain: shoal
      restartPolicy: Never
      terminationGracePeriodSeconds: 300
      containers:
        - name: train
          image: YOUR_IMAGE_WITH_SHOAL
          command: [bash, -c]
          args:
            - >-
              exec torchrun --nnodes 2 --nproc-per-node 8 --node-rank $JOB_COMPLETION_INDEX
              --master-addr shoal-0.shoal
              -m shoal train gpt --preset base --layout dp=2,ep=8
              --data /shared/stores/corpus --out /shared/runs/base
          env:
            - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "240"}
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: memory, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: YOUR_READ_WRITE_MANY_CLAIM}
        - name: memory
          emptyDir: {medium: Memory}
