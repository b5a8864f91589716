apiVersion: v1
kind: Service
metadata:
  name: shoal
spec:
  clusterIP: None
  selector:
    job-name: shoal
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
              --master-addr shoal-0.shoal --shutdown-timeout 240
              -m shoal train gpt --preset base --layout dp=2,ep=8 --precision bf16
              --data /shared/stores/corpus --out /shared/runs/base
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
