apiVersion: apps/v1
kind: Deployment
metadata: {name: ctrserve-worker}
spec:
  replicas: 1
  selector:
    matchLabels: {app: ctrserve-worker}
  template:
    metadata:
      labels: {app: ctrserve-worker}
    spec:
      containers:
        - name: worker
          image: ctrserve-train
          args: [worker, --starter] # Without a model no replica is ready, so /admin is out of reach.
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "4", memory: 8Gi}
          volumeMounts:
            - {name: store, mountPath: /store}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: store, persistentVolumeClaim: {claimName: ctrserve-store}}
        - {name: tmp, emptyDir: {}}
