"""The register tile and the loops around it, which do every dense product."""
