apiVersion: apps/v1
kind: Deployment
metadata: {name: ctrserve}
spec:
  selector:
    matchLabels: {app: ctrserve}
  template:
    metadata:
      labels: {app: ctrserve}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 40
      containers:
        - name: ctrserve
          image: ctrserve
          args: [serve, --workers, "2", --threads, "1", --redis-url, "redis://ctrserve-redis:6379"]
          envFrom: # CTRSERVE_ADMIN_TOKEN and the like. Without it, the token is generated in the store.
            - secretRef: {name: ctrserve, optional: true}
          ports: [{name: http, containerPort: 8000}]
          resources:
            requests: {cpu: "2", memory: 1Gi}
            limits: {memory: 2Gi}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            preStop: # Until the Service has stopped sending requests here.
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: store, mountPath: /store}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: store, persistentVolumeClaim: {claimName: ctrserve-store}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: ctrserve}
spec:
  selector: {app: ctrserve}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: ctrserve}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: ctrserve}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: 60}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: ctrserve}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: ctrserve}
