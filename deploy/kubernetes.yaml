apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: jaxllm-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jaxllm
spec:
  replicas: 1
  strategy:
    type: Recreate  # the new pod needs the old one's GPU and volume
  selector:
    matchLabels:
      app: jaxllm
  template:
    metadata:
      labels:
        app: jaxllm
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45  # more than preStop and --shutdown-timeout together
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        # Or each mount makes the compiled programs group-writable, and they are then ignored.
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: jaxllm
          image: registry.example.com/jaxllm:0.1.0
          args:
            - meta-llama/Llama-3.1-8B-Instruct
            - --max-model-len=8192
            - --shutdown-timeout=30
            - --grpc-port=50051 # named, so that it never moves away from the Service
          env:
            - name: JAXLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: jaxllm, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: jaxllm, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          startupProbe:  # 30 minutes to download, load and compile
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:  # until the Service has stopped sending requests here
              exec:
                command: [sleep, "5"]
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: jaxllm-cache}
        - name: shm  # for NCCL, with several GPUs
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: jaxllm
spec:
  selector:
    app: jaxllm
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
