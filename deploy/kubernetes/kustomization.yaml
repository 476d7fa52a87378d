apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [store.yaml, server.yaml, worker.yaml, redis.yaml]
images: # Build and push these, then name your registry here.
  - {name: ctrserve, newName: registry.example.com/ctrserve, newTag: 0.1.0}
  - {name: ctrserve-train, newName: registry.example.com/ctrserve-train, newTag: 0.1.0}
patches:
  - path: locked-down.yaml
    target: {kind: Deployment}
