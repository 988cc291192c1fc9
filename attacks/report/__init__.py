"""What an attack leaves for people: pictures, tables, plots, and its sections of report.html."""
