apiVersion: apps/v1
kind: Deployment
metadata: {name: ctrserve-redis}
spec:
  replicas: 1
  selector:
    matchLabels: {app: ctrserve-redis}
  template:
    metadata:
      labels: {app: ctrserve-redis}
    spec:
      containers:
        - name: redis
          image: redis:7.2-alpine
          args: [redis-server, --maxmemory, 512mb, --maxmemory-policy, allkeys-lfu, --save, ""]
          ports: [{containerPort: 6379}]
          resources:
            requests: {cpu: 500m, memory: 768Mi}
            limits: {memory: 768Mi}
          readinessProbe:
            exec: {command: [redis-cli, ping]}
---
apiVersion: v1
kind: Service
metadata: {name: ctrserve-redis}
spec:
  selector: {app: ctrserve-redis}
  ports: [{port: 6379}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: ctrserve-redis}
spec:
  podSelector:
    matchLabels: {app: ctrserve-redis}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: ctrserve}
