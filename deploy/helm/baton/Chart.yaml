apiVersion: v2
name: baton
description: An OpenAI-compatible LLM serving cluster that splits prefill from decode
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.28.0-0"
