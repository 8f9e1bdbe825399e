# An example for KubeRay 1.6 or newer. It has not been run on Kubernetes. docs/guide/cluster.md says what to create first.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: duplex
spec:
  excludeHeadPodFromServeSvc: true
  serveConfigV2: |
    proxy_location: Disabled
    applications:
      - name: duplex
        import_path: duplex_server.cluster.deployment:build
        route_prefix: null
        args:
          door: duplex-reports:8001
          flags: [--drain-seconds, 120, --log-format, json]
          drain_file: /tmp/drain
        deployments:
          - name: replica
            num_replicas: 2
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token} # KubeRay makes the token, and gives it to Ray's pods
    headGroupSpec:
      rayStartParams: {}
      template:
        metadata:
          labels: &labels
            app.kubernetes.io/part-of: duplex
        spec:
          containers:
            - name: ray
              image: &image registry.example.com/duplex-server:cluster
              env: &variables
                - name: DUPLEX_CLUSTER_KEY
                  valueFrom:
                    secretKeyRef: {name: duplex, key: cluster-key}
                # An update deletes the head with the workers, which must outlast it while they drain.
                - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "180"}
              # KubeRay's own probes run wget, and wait for a Serve proxy. The image has no wget, and we run no proxy.
              readinessProbe: &ready
                httpGet: &health {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
              livenessProbe: &alive
                httpGet: *health
                initialDelaySeconds: 60
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 30
              resources:
                limits: {cpu: 2, memory: 4Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          metadata:
            labels: *labels
          spec:
            terminationGracePeriodSeconds: 150 # the drain, and time to close
            securityContext:
              runAsNonRoot: true
              fsGroup: 1000
            containers:
              - name: ray
                image: *image
                env: *variables
                readinessProbe: *ready
                livenessProbe: *alive
                lifecycle:
                  preStop: # returns once the pod's replicas have drained
                    exec:
                      command: [sh, -c, touch /tmp/drain && flock /tmp/drain.lock true]
                resources:
                  limits: {cpu: 16, memory: 48Gi, nvidia.com/gpu: 1}
                volumeMounts:
                  - {name: models, mountPath: /models}
                  - {name: data, mountPath: /data}
            volumes:
              - name: models
                persistentVolumeClaim: {claimName: duplex-models}
              - name: data
                persistentVolumeClaim: {claimName: duplex-data}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: duplex-door
spec:
  replicas: 1 # it keeps the only queue
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: duplex-door}
  template:
    metadata:
      labels: {app: duplex-door, app.kubernetes.io/part-of: duplex}
    spec:
      terminationGracePeriodSeconds: 150
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: door
          image: registry.example.com/duplex-server:cluster
          command: [duplex-server, cluster, --replicas, "0", --reports, "0.0.0.0:8001", --log-format, json]
          env:
            - {name: DUPLEX_DRAIN_SECONDS, value: "120"}
            - name: DUPLEX_API_KEY
              valueFrom:
                secretKeyRef: {name: duplex, key: api-key}
            - name: DUPLEX_CLUSTER_KEY
              valueFrom:
                secretKeyRef: {name: duplex, key: cluster-key}
          readinessProbe:
            httpGet: {path: /readyz, port: 8000}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: 8000}
            initialDelaySeconds: 10
          resources:
            requests: {cpu: 1, memory: 1Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: duplex-data}
---
# For callers. Point your ingress here.
apiVersion: v1
kind: Service
metadata:
  name: duplex-calls
spec:
  selector: {app: duplex-door}
  ports:
    - port: 8000
---
apiVersion: v1
kind: Service
metadata:
  name: duplex-reports
spec:
  publishNotReadyAddresses: true # the gateway is ready only once a replica has reported
  selector: {app: duplex-door}
  ports:
    - port: 8001
---
# Whoever reaches Ray's ports can run code. Only the gateway's port 8000 is open to all.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: duplex
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: duplex}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: duplex}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: duplex-callers
spec:
  podSelector:
    matchLabels: {app: duplex-door}
  ingress:
    - ports:
        - port: 8000
