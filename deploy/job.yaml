# Answers the questions in questions.yaml for each row of tickets.csv, in 4 pods that each run one shard.
# Put both files on the claim "decisions", which every pod must be able to write at once (ReadWriteMany). Then:
#   kubectl apply -f deploy/job.yaml
# When the Job has ended, join the parts from any machine that has the volume. The merge loads no Model:
#   vllm_inferencer --merge /data/part-*.csv --output /data/answers.csv
apiVersion: batch/v1
kind: Job
metadata:
  name: decisions
spec:
  completionMode: Indexed
  # The same number as in --shard below. A lower parallelism runs the shards in turns.
  completions: 4
  parallelism: 4
  # A retry has the same command, so the retry resumes its shard's part.
  backoffLimitPerIndex: 3
  podFailurePolicy:
    rules:
      # Bad input or failed rows, which a retry would only repeat. The other shards go on.
      - action: FailIndex
        onExitCodes: {containerName: shard, operator: In, values: [2]}
      # An eviction uses up no retry.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  # A pod is replaced only after that pod has ended, so two pods never write one part.
  podReplacementPolicy: Failed
  template:
    spec:
      restartPolicy: Never
      # A Service named "inferencer" would otherwise set INFERENCER_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: shard
          # Build the image from deploy/Dockerfile and push the image where the cluster can pull from.
          image: vllm-inferencer:0.1.0
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          args:
            - --questions=/data/questions.yaml
            - --input=/data/tickets.csv
            - --prompt-column=text
            - --shard=$(JOB_COMPLETION_INDEX)/4
            - --output=/data/part-$(JOB_COMPLETION_INDEX).csv
          env:
            - {name: HF_HOME, value: /models}
            - {name: INFERENCER_MODEL, value: HuggingFaceTB/SmolLM2-360M-Instruct}
            # A commit, so that every shard and every retry has the same weights.
            - {name: INFERENCER_REVISION, value: a10cc1512eabd3dde888204e902eca88bddb4951}
            - {name: INFERENCER_LOG_FORMAT, value: json}
          # The CPU limit sets the number of threads.
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: decisions}
        - name: models
          emptyDir: {sizeLimit: 2Gi}
        # For a job's temporary files, since the root is read-only.
        - name: tmp
          emptyDir: {}
