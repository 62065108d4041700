apiVersion: v2
name: kiln
description: Kubernetes's Agent Sandbox API on Kiln's microVMs
type: application
version: 0.1.0
kubeVersion: ">=1.30.0-0"
