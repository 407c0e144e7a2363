"""Turns results into what people read: terminal output, tables, plots and HTML pages.

Most modules hold the output of one command, and their plots are in a module of their own so that matplotlib is
imported only when a plot is asked for. Text that comes from a trace or a user is always escaped, so that it is never
taken for HTML, a spreadsheet formula or a terminal's control code.
"""
