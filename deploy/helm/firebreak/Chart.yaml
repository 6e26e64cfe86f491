apiVersion: v2
name: firebreak
description: Containment for security tests that AI agents run
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
