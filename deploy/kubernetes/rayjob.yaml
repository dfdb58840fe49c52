# One run, on a cluster of its own. Both worker groups start empty, so a night with no work starts only the head.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: zoofuse
spec:
  entrypoint: zoofuse run /etc/zoofuse/zoofuse.yaml
  shutdownAfterJobFinishes: true
  # A run that is cut off keeps its finished jobs, and the next one does the rest.
  activeDeadlineSeconds: 72000
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      # For a private registry. Kubernetes only warns if there is no such Secret.
      imagePullSecrets: &registry [{name: zoofuse-registry}]
      securityContext: &user {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: submitter
          image: &cpu-image zoofuse:0.2.0-cpu
          securityContext: &confined {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          resources:
            limits: {cpu: 1, memory: 1Gi}

  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {idleTimeoutSeconds: 120, securityContext: *confined}

    headGroupSpec:
      # The head runs the driver and no jobs.
      rayStartParams: {num-cpus: "0", memory: "4294967296", object-store-memory: "1073741824"}  # 4 and 1 GiB
      template:
        spec:
          imagePullSecrets: *registry
          securityContext: *user
          containers:
            - name: ray
              image: *cpu-image
              envFrom: &credentials [{secretRef: {name: zoofuse-s3}}]
              securityContext: *confined
              resources:
                limits: {cpu: 2, memory: 8Gi}
              volumeMounts: &mounts [{name: config, mountPath: /etc/zoofuse}]
          # Workers get the config's folder too, for the file that `accept` may name.
          volumes: &volumes [{name: config, configMap: {name: zoofuse-config}}]

    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        # Left to itself, KubeRay offers tasks the whole memory limit, which the object store and Ray itself share.
        rayStartParams: {memory: "23622320128", object-store-memory: "8589934592"}  # 22 and 8 GiB
        template:
          spec:
            imagePullSecrets: *registry
            securityContext: *user
            containers:
              - name: ray
                image: *cpu-image
                envFrom: *credentials
                securityContext: *confined
                resources:
                  limits: {cpu: 8, memory: 32Gi, ephemeral-storage: 100Gi}
                volumeMounts: *mounts
            volumes: *volumes

      - groupName: h100
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        rayStartParams:
          memory: "48318382080"  # 45 GiB
          object-store-memory: "17179869184"  # 16 GiB
          # With no pod running, this is how the autoscaler knows which accelerator the group has.
          resources: '"{\"accelerator_type:H100\": 1}"'
        template:
          spec:
            imagePullSecrets: *registry
            securityContext: *user
            nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray
                image: zoofuse:0.2.0-gpu
                envFrom: *credentials
                securityContext: *confined
                resources:
                  limits: {cpu: 8, memory: 64Gi, ephemeral-storage: 100Gi, nvidia.com/gpu: 1}
                volumeMounts: *mounts
            volumes: *volumes
