"""The backend boundary, and the backends behind it. Nothing here knows a geometry."""
