"""The HTML report: one file that holds the analysis as data, and the styles and scripts that show
it.
"""
