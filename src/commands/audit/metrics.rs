//! An audit's counts in Prometheus's text format, for node_exporter's textfile collector.

use tpgate_judge::audit::Counts;

/// `now` is in seconds since 1970.
pub fn render(counts: &Counts, now: f64) -> String {
    let plain = |value: f64| vec![(String::new(), value)];
    let labelled = |label: &str, value: &dyn std::fmt::Display, count: usize| {
        (format!("{{{label}=\"{value}\"}}"), count as f64)
    };
    let audited = [("pass", counts.passed), ("fail", counts.failed)];
    let metrics = [
        (
            "requests_served_total",
            "Requests that the engine has served.",
            plain(counts.served as f64),
        ),
        (
            "requests_dropped_total",
            "Requests that a full disk or a slow writer cost.",
            plain(counts.dropped as f64),
        ),
        (
            "requests_audited_total",
            "Requests that were judged.",
            audited.map(|(it, count)| labelled("verdict", &it, count)).into(),
        ),
        (
            "findings_total",
            "Findings, by their check.",
            counts.findings.iter().map(|(it, count)| labelled("check", it, *count)).collect(),
        ),
        (
            "passing",
            "1 if a request has passed and there is no finding.",
            plain((counts.passed > 0 && counts.findings.is_empty()).into()),
        ),
        (
            "newest_request_timestamp_seconds",
            "When the newest judged request arrived.",
            counts.newest.map(plain).unwrap_or_default(),
        ),
        ("last_update_timestamp_seconds", "When this file was written.", plain(now)),
    ];
    let mut text = String::new();
    for (name, help, samples) in metrics {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        text += &format!("# HELP tpgate_{name} {help}\n# TYPE tpgate_{name} {kind}\n");
        text.extend(
            samples.iter().map(|(labels, value)| format!("tpgate_{name}{labels} {value}\n")),
        );
    }
    text
}
