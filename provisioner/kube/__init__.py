"""Generic Kubernetes client code: the client, credentials, informers, the work queue, leader election and events."""
