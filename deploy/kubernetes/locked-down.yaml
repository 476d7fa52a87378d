# Applied to every pod.
- op: add
  path: /spec/template/spec/securityContext
  value:
    runAsNonRoot: true
    runAsUser: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
- op: add
  path: /spec/template/spec/containers/0/securityContext
  value: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
- {op: add, path: /spec/template/spec/automountServiceAccountToken, value: false}
# Service links would set CTRSERVE_PORT, and other variables that ctrserve refuses as unknown.
- {op: add, path: /spec/template/spec/enableServiceLinks, value: false}
