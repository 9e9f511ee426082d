{{/* What values.schema.json cannot say. This renders nothing. Helm takes the last name first. */}}
{{- $v := .Values }}
{{- /* Helm deletes a value that is set to null. The schema cannot ask for these, since a model may leave them out. */}}
{{- $lists := list "image" "resources" "podLabels" "extraArgs" "extraEnv" }}
{{- $pool := concat $lists (list "replicas" "gpus" "gpuResource" "drainSeconds" "startupSeconds" "autoscaling" "ports" "rdma" "disruptionBudget") }}
{{- range $part, $keys := dict "image" (list "repository") "planner" $lists "prefill" $pool "decode" $pool }}
  {{- range $keys }}
    {{- if not (hasKey (get $v $part) .) }}{{ fail (printf "%s.%s cannot be null; leave it out, or give an empty value" $part .) }}{{ end }}
  {{- end }}
{{- end }}
{{- $scaled := dict "router" $v.router.autoscaling }}
{{- $names := dict }}
{{- range $number, $model := include "baton.models" . | fromYamlArray }}
  {{- $at := printf "models[%d]" $number }}
  {{- range $key := list "name" "servedName" }}
    {{- $entry := printf "%s %s" $key (get $model $key) }}
    {{- if hasKey $names $entry }}{{ fail (printf "%s.%s is %q, as an earlier model's is; change one" $at $key (get $model $key)) }}{{ end }}
    {{- $_ := set $names $entry true }}
  {{- end }}
  {{- $fewest := 0 }}
  {{- range $role := list "prefill" "decode" }}
    {{- $pool := get $model $role }}
    {{- $_ := set $scaled (printf "%s: %s" $at $role) $pool.autoscaling }}
    {{- $fewest = add $fewest (ternary $pool.replicas $pool.autoscaling.minReplicas (eq $pool.autoscaling.mode "none")) }}
    {{- if hasKey ($pool.resources.limits | default dict) $pool.gpuResource }}{{ fail (printf "%s: ask for GPUs with %s.gpus, not in its resources" $at $role) }}{{ end }}
    {{- if and $pool.hostNetwork $v.networkPolicy.enabled (not $v.networkPolicy.nodes) }}{{ fail (printf "%s: no policy can select a pod with %s.hostNetwork; put the nodes' addresses in networkPolicy.nodes" $at $role) }}{{ end }}
    {{- if lt (values $pool.ports | uniq | len) 3 }}{{ fail (printf "%s: %s.ports must all differ" $at $role) }}{{ end }}
  {{- end }}
  {{- if $model.isPlanned }}
    {{- if not (or $model.planner.ttftTarget $model.planner.itlTarget) }}{{ fail (printf "%s: autoscaling needs planner.ttftTarget or planner.itlTarget" $at) }}{{ end }}
    {{- if and $model.planner.maxWorkers (lt (int $model.planner.maxWorkers) (int $fewest)) }}{{ fail (printf "%s: planner.maxWorkers is below the %d that the pools must have; raise it" $at $fewest) }}{{ end }}
    {{- if and (eq $model.decode.autoscaling.mode "none") (not $model.decode.replicas) }}{{ fail (printf "%s: decode.replicas is 0, so there is nothing to plan for; raise it" $at) }}{{ end }}
  {{- end }}
{{- end }}
{{- range $at, $scaling := $scaled }}
  {{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}{{ fail (printf "%s.autoscaling.minReplicas is above maxReplicas; change one" $at) }}{{ end }}
  {{- if and (eq $scaling.mode "keda") (ne $at "router") (not $v.keda.prometheusAddress) }}{{ fail (printf "%s.autoscaling.mode is keda; set keda.prometheusAddress" $at) }}{{ end }}
{{- end }}
{{- if and $v.networkPolicy.enabled $v.networkPolicy.clients $v.monitoring.podMonitor.enabled (not $v.networkPolicy.monitoring) }}{{ fail "networkPolicy.clients would keep Prometheus from the routers; set networkPolicy.monitoring" }}{{ end }}
{{- if and $v.httpRoute.enabled (not $v.httpRoute.parentRefs) }}{{ fail "httpRoute.parentRefs must name a Gateway" }}{{ end }}
{{- if and $v.ingress.enabled $v.ingress.tlsSecret (not $v.ingress.host) }}{{ fail "ingress.tlsSecret needs ingress.host" }}{{ end }}
{{- if and $v.huggingFace.token $v.huggingFace.existingSecret }}{{ fail "give huggingFace.token or huggingFace.existingSecret, not both" }}{{ end }}
{{- if gt (list $v.cache.existingClaim $v.cache.hostPath $v.cache.create | compact | len) 1 }}{{ fail "give only one of cache.existingClaim, cache.hostPath and cache.create" }}{{ end }}
{{- if and $v.etcd.existingSecret (not $v.etcd.endpoints) }}{{ fail "etcd.existingSecret is a login for your own etcd; set etcd.endpoints" }}{{ end }}
{{- if and $v.etcd.tlsSecret (contains "http://" (join "," $v.etcd.endpoints)) }}{{ fail "with etcd.tlsSecret, etcd.endpoints must start with https://" }}{{ end }}
{{- if and $v.valkey.existingSecret (not $v.valkey.url) }}{{ fail "valkey.existingSecret is a password for your own Valkey; set valkey.url" }}{{ end }}
{{- if and $v.valkey.url (not $v.valkey.enabled) }}{{ fail "valkey.url is set, but valkey.enabled is false; change one" }}{{ end }}
