"""`upgrade-volumes`: gives existing PVs the node affinity that new ones get. It never touches a disk."""
