"""Tables and figures as HTML, CSV, LaTeX and PDF."""
