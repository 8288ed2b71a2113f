apiVersion: v2
name: spot-handler
description: Drains Kubernetes nodes before AWS takes their machines away
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [aws, spot, autoscaling, drain]
