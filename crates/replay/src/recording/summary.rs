//! Writes a recording's pack, with a summary that can be pasted into a bug report.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result};
use serde_json::Value;
use tpgate_base::{
    files,
    text::{self, printable},
};
use tpgate_evidence::Finding;
use tpgate_judge::report::markdown::{block, code, table};

use super::{PackedRecording, SiteFiles, script::SCRIPT};
use crate::pack::{self, Contents, NO_TEMPORARY_FOLDER};

const SUMMARY: &str = "summary.md";
const REQUEST: &str = "request.json";
const MAY_REVEAL: &str = "its tensors can still reveal tokens to someone who has the checkpoint, most easily those of early layers";
const NO_SITE: &str =
    "it has no tensors, since no one site of one request shows this finding without token ids";
/// These facts say where the engine ran, and not what it was.
const PLACES: [&str; 3] = ["hosts", "devices", "folder"];

/// What is known of a recording's failure.
pub struct Reported {
    /// Its message must have no host name, text or token id that the pack should not have.
    pub finding: Finding,
    /// How many findings have the same check, site and ranks.
    pub alike: usize,
    /// The engine's versions and settings.
    pub facts: BTreeMap<String, String>,
    /// The request's text and token ids, if the user has asked for them.
    pub request: Option<Value>,
}

fn summary(reported: &Reported, finding: &Finding, name: &str, has_site: bool) -> String {
    let mut parts = vec![format!("## tpgate: {}", code(finding.cause())), block(&finding.message)];
    parts.push(format!(
        "tpgate {} compared what the engine recorded with a reference from its checkpoint. Findings like this one: {}.",
        env!("CARGO_PKG_VERSION"),
        reported.alike
    ));
    if has_site {
        let rank = finding.ranks.first().map_or("0".to_owned(), ToString::to_string);
        let (unpack, replay) = (
            text::shell_line(["tar", "xzf", name]),
            text::shell_line(["tpgate", "replay", name, "--rank", &rank]),
        );
        parts.push(
            "Either line shows it without the checkpoint or a GPU. The first needs only PyTorch."
                .to_owned(),
        );
        parts.push(block(&format!("{unpack} && python {SCRIPT}\n{replay}")));
    }
    let facts = reported.facts.iter().filter(|it| !PLACES.contains(&it.0.as_str()));
    parts.push(table(
        ["the engine's", "value"],
        facts.map(|(name, value)| [code(name), code(value)]).collect(),
    ));
    let text =
        if reported.request.is_some() { "the request's text" } else { "no text and no token ids" };
    parts.push(format!("The pack has {text}; {}.\n", if has_site { MAY_REVEAL } else { NO_SITE }));
    parts.join("\n\n")
}

/// Writes the pack, and returns the lines that say what it holds.
pub fn pack(to: &Path, reported: &Reported, site: Option<SiteFiles>) -> Result<Vec<String>> {
    let (folder, site, checkpoint, finding) = match site {
        Some(SiteFiles { folder, site, excerpt, finding }) => {
            (folder, Some(site), Some(excerpt), finding)
        }
        None => (
            tempfile::tempdir().context(NO_TEMPORARY_FOLDER)?,
            None,
            None,
            reported.finding.clone(),
        ),
    };
    let name = to.file_name().unwrap_or_default().to_string_lossy();
    let text = summary(reported, &finding, &name, site.is_some());
    files::write_atomic(&folder.path().join(SUMMARY), text.as_bytes())?;
    let mut lines =
        vec![format!("finding: {}", printable(finding.cause())), "it holds:".to_owned()];
    lines.push(format!(
        "  {SUMMARY}, to paste into a bug report, with the engine's versions and flags"
    ));
    if let Some(request) = &reported.request {
        files::write_json(&folder.path().join(REQUEST), request)?;
        lines.push(format!("  {REQUEST}, with the request's text and token ids"));
    }
    if let Some(site) = &site {
        let (tokens, rank) =
            (site.groups.len(), finding.ranks.first().copied().unwrap_or_default());
        let replay = text::shell_line([
            "tpgate",
            "replay",
            &to.to_string_lossy(),
            "--rank",
            &rank.to_string(),
        ]);
        lines.extend([
            format!("  the tensors of {tokens} tokens of one request at that site, the model's config and the site's weights"),
            format!("  {SCRIPT}, which shows the difference with PyTorch alone"),
        ]);
        lines.extend(
            reported
                .request
                .is_none()
                .then(|| format!("it has no text and no token ids, but {MAY_REVEAL}")),
        );
        lines.push(format!("replay it anywhere with: {}", printable(&replay)));
    } else {
        lines.push(NO_SITE.to_owned());
    }
    let entries = fs::read_dir(folder.path())?.flatten();
    let files =
        entries.map(|it| (it.file_name().to_string_lossy().into_owned(), it.path())).collect();
    let recording = Some(PackedRecording { finding: finding.message, site });
    lines.insert(0, pack::write(to, &files, Contents { case: None, checkpoint, recording })?);
    Ok(lines)
}
