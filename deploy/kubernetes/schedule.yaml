# KubeRay's own RayCronJob lets runs overlap. This CronJob's pod lives as long as its RayJob, and fails if that does.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: zoofuse
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  jobTemplate:
    spec:
      backoffLimit: 0
      activeDeadlineSeconds: 75600  # An hour more than the RayJob's.
      template:
        spec:
          serviceAccountName: zoofuse-schedule
          restartPolicy: Never
          securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: run
              image: alpine/kubectl:1.34.1
              command: [sh, -ec]
              args:
                - |
                  get_field() { kubectl get rayjob/zoofuse --ignore-not-found --output="jsonpath={$1}"; }
                  # An invalid RayJob gets no endTime.
                  has_ended() { case $1 in Complete | Failed | ValidationFailed) ;; *) return 1 ;; esac; }

                  # `Forbid` does not count a Job that was started by hand.
                  created=$(get_field .metadata.creationTimestamp)
                  status=$(get_field .status.jobDeploymentStatus)
                  # A RayJob that has outlived its deadline without ending is stuck, and is replaced.
                  cutoff=$(date -u -d "@$(($(date +%s) - 75600))" +%Y%m%d%H%M%S)
                  if [ -n "$created" ] && ! has_ended "$status" && [ "$(echo "$created" | tr -dc 0-9)" -gt "$cutoff" ]; then
                    echo "The run before is still going, so this one is skipped."
                    exit
                  fi
                  kubectl delete rayjob/zoofuse --ignore-not-found --cascade=foreground --timeout=10m
                  kubectl create --filename=/etc/zoofuse/rayjob.yaml
                  until status=$(get_field .status.jobDeploymentStatus) && has_ended "$status"; do
                    sleep 30
                    if name=$(get_field .metadata.name) && [ -z "$name" ]; then
                      echo "The RayJob was deleted before it ended."
                      exit 1
                    fi
                  done
                  echo "The RayJob's status is $status. $(get_field .status.message)"
                  [ "$status" = Complete ]
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              volumeMounts: [{name: rayjob, mountPath: /etc/zoofuse}]
          volumes: [{name: rayjob, configMap: {name: zoofuse-rayjob}}]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: zoofuse-schedule
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: zoofuse-schedule
rules:
  - apiGroups: [ray.io]
    resources: [rayjobs]
    verbs: [create, get, list, watch]
  - apiGroups: [ray.io]
    resources: [rayjobs]
    resourceNames: [zoofuse]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: zoofuse-schedule
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: zoofuse-schedule}
subjects:
  - {kind: ServiceAccount, name: zoofuse-schedule}
