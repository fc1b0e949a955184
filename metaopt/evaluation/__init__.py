"""Measure runs and tasks. The results are typed, and the reports only draw them."""
