# For kind, minikube or Docker Desktop, with two cores and 6 GB to spare:
#   docker build -f deploy/Dockerfile --target cpu -t baton:0.1.0 .
#   kind load docker-image baton:0.1.0
#   helm install baton deploy/helm/baton -f deploy/helm/examples/laptop.yaml
logFormat: text

router:
  replicas: 1
  preStopSeconds: 0
  drainSeconds: 20

prefill: &worker
  drainSeconds: 20
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {cpu: "1", memory: 2Gi}  # a worker sizes its threads and its KV pool by these

decode: *worker

valkey:
  persistence: {enabled: false}
