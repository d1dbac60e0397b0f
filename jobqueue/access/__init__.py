"""Who can reach a cluster, and how: its folder, record, credentials, addresses and dashboard."""
