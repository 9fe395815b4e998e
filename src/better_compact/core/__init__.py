"""The pure core: history, the ladder, plans and the rule for when to cut. It knows no format, host, disk or clock."""
