"""HTML reports of a run, an evaluation or a data set. Each is one file that needs no network and runs no script."""

from lamina.report.render import check_report_path, write_data_report, write_evaluation_report, write_report

__all__ = ["check_report_path", "write_data_report", "write_evaluation_report", "write_report"]
