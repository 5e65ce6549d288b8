apiVersion: v2
name: hatchway
description: A data plane that binds every request to one signed execution of a sandbox
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
