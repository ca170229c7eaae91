# Trains on four hosts with one GPU each. docs/gpu.md#several-gpus-and-hosts has what to fill in.
# To change the number of hosts, change completions, parallelism and TF_CONFIG's list together.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # One lost pod fails all four, and each is replaced.
  backoffLimit: 40
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      # Bad flags or data: another start would not help.
      - action: FailJob
        onExitCodes:
          operator: In
          values: [2]
  template:
    metadata:
      labels:
        app: train
    spec:
      subdomain: train
      restartPolicy: Never
      # Enough for a step, a checkpoint, and any evaluation or export that is under way.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
      # Many ReadWriteMany volumes ignore fsGroup, and belong to root.
      initContainers:
        - name: own-folders
          image: registry.example.com/trainer:1
          command: [install, --directory, --owner=1000, --group=1000, /runs/photos, /runs/cache]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: [CHOWN, FOWNER, DAC_OVERRIDE]
          volumeMounts:
            - {name: runs, mountPath: /runs}
      containers:
        - name: train
          # docker build --target train, pushed to your registry.
          image: registry.example.com/trainer:1
          args:
            - --data=/data
            - --model_dir=/runs/photos
            - --cache_dir=/runs/cache
            - --gpu=all
            - --require_gpu
            - --trainable=all
            - --batch_size=256
          env:
            - name: INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: TF_CONFIG
              value: >-
                {"cluster": {"worker": ["train-0.train:2222", "train-1.train:2222",
                "train-2.train:2222", "train-3.train:2222"]},
                "task": {"type": "worker", "index": $(INDEX)}}
          ports:
            - containerPort: 2222
          resources:
            # Without a request, the threads that decode images may get no CPU, and the pod is the
            # first to be evicted.
            requests:
              cpu: 4
              memory: 12Gi
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: runs, mountPath: /runs}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        # NCCL needs more than a container's 64 MB.
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: data
          persistentVolumeClaim: {claimName: photos, readOnly: true}
        # ReadWriteMany: every pod needs the run folder.
        - name: runs
          persistentVolumeClaim: {claimName: runs}
---
# Gives each pod the name train-<index>.train.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app: train
  ports:
    - port: 2222
---
# Whoever reaches port 2222 can run code as the trainer. NCCL opens further ports between the pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: train
spec:
  podSelector:
    matchLabels:
      app: train
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app: train
