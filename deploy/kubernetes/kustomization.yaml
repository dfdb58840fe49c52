apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: zoofuse
resources:
  - schedule.yaml
configMapGenerator:
  - name: zoofuse-config
    files: [zoofuse.yaml]
  # The schedule creates the RayJob from this copy each night, so applying this folder starts no run.
  - name: zoofuse-rayjob
    files: [rayjob.yaml]
generatorOptions:
  disableNameSuffixHash: true
