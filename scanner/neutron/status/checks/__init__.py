"""Names what else keeps a port from working. It only reads; `table` lists the checks."""
