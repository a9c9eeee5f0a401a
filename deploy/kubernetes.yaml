# Set `image` to where you pushed the build of deploy/Dockerfile, then:
#   kubectl create secret generic selfright --from-literal=api-key="$(openssl rand -hex 24)"
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: selfright
spec:
  replicas: 1
  strategy: # the old pod serves until the new one is ready, so an update needs a spare GPU
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 4200
  selector:
    matchLabels: {app: selfright}
  template:
    metadata:
      labels: {app: selfright}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      # preStop, then --shutdown-timeout, then time for the engines to end.
      terminationGracePeriodSeconds: 155
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: selfright
          image: selfright:0.1.0
          args:
            - HuggingFaceTB/SmolVLM-256M-Instruct
            - --device=cuda
            - --shutdown-timeout=120
            - --hand-over-port # kept-alive connections still reach a pod that has left the Service
          env:
            - name: SELFRIGHT_API_KEY
              valueFrom:
                secretKeyRef: {name: selfright, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: selfright, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          # An hour to download and load the model.
          startupProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 720
          # Never /health: it is 503 during a long recovery, and a kill then would lose the paused streams.
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          lifecycle:
            preStop: # the Service must stop sending new connections before the port closes
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: data # one for each pod, since the old and the new may be on different nodes
          ephemeral:
            volumeClaimTemplate:
              spec:
                accessModes: [ReadWriteOnce]
                resources:
                  requests: {storage: 100Gi}
        - name: tmp
          emptyDir: {}
        - name: shm # tensor-parallel ranks talk through it
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: selfright
spec:
  selector: {app: selfright}
  ports:
    - {name: http, port: 8000, targetPort: http}
