# The storage class must give every pod atomic renames and flock, as NFSv4 and CephFS do.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: ctrserve-store}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
