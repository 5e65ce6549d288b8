{{- with .Values.example.namespace }}
# The shape of a sandbox. Here the guest stands in the VMM's place, so nothing isolates it from the rest of its pod.
# For untrusted code, give the first container a VMM's image and command, and name that in the annotation.
apiVersion: v1
kind: Pod
metadata:
  name: example
  namespace: {{ . }}
  labels: {hatchway/sandbox: example}
  annotations: {hatchway/vmm-executable: /usr/bin/hatchway}
spec:
  shareProcessNamespace: true
  automountServiceAccountToken: false
  {{- include "hatchway.podSecurity" $ | nindent 2 }}
  containers:
    - name: vmm
      {{- include "hatchway.container" $ | nindent 6 }}
      command: [sh, -c, 'echo $$$$ > /run/hatchway/vmm.pid && exec "$@"', sh]
      args: [/usr/bin/hatchway, guest, --socket=/run/hatchway/v.sock, --, /usr/bin/hatchway, page, "8000"]
      volumeMounts:
        - {name: run, mountPath: /run/hatchway}
    - name: bridge
      {{- include "hatchway.container" $ | nindent 6 }}
      env: &env
        {{- include "hatchway.podEnv" $ | nindent 8 }}
        - {name: SANDBOX, valueFrom: {fieldRef: {fieldPath: "metadata.labels['hatchway/sandbox']"}}}
      args:
        - bridge
        - --sandbox=$(SANDBOX)
        - --activation=$(POD_UID)
        - --socket=/run/hatchway/bridge.sock
        - --vsock=/run/hatchway/v.sock
        - --vmm-pid-file=/run/hatchway/vmm.pid
      volumeMounts:
        - {name: run, mountPath: /run/hatchway}
    - name: netgtw
      {{- include "hatchway.container" $ | nindent 6 }}
      {{- include "hatchway.probes" $ | nindent 6 }}
      env: *env
      args:
        - netgtw
        {{- include "hatchway.joinFlags" $ | nindent 8 }}
        - --only=$(SANDBOX)
        - --listen=$(POD_IP):7401
      volumeMounts:
        - {name: run, mountPath: /run/hatchway}
        - {name: state, mountPath: /var/lib/hatchway}
        - {name: identity, mountPath: /etc/hatchway, readOnly: true}
  volumes:
    - {name: run, emptyDir: {}}
    {{- include "hatchway.joinVolumes" $ | nindent 4 }}
{{- end }}
