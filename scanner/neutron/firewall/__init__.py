"""One update of the filters, from the server's answer to the cut; and anti-spoofing."""
