"""`plan`: where the pods and volumes of manifests would go."""
