"""The parts from which features build a SQL query. None of them imports SQLGlot."""
