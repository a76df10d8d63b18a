//! What an audit of a tapped run measures, and the file in which that is stored.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tpgate_base::{
    digest::Digest,
    files,
    ids::{Site, TokenId},
};
use tpgate_numerics::{
    precision::Precision,
    standing::{Place, Standing},
};

use crate::{Real, measurement::Measurement};

pub const FILE: &str = "measurements.json";
const SCHEMA: u32 = 1;

/// How a chosen token compares with the others, after its request's penalties and biases.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct MeasuredChoice {
    pub position: usize,
    /// These two are only for a message, and are not stored.
    #[serde(skip)]
    pub chosen: Option<TokenId>,
    #[serde(skip)]
    pub likeliest: Option<TokenId>,
    /// How far its logit is below the largest. It is infinite if its settings rule the token out.
    pub gap: Real,
    /// How much of that the doubt about the two logits can explain.
    pub tie: Real,
    /// The two are there only for a sampled token. It has no place if it is at the edge of a
    /// filter, or if the logits are not known well enough.
    pub standing: Option<Standing>,
    pub place: Option<Place>,
}

/// What was measured of one request.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RequestAudit {
    /// In the order of their sites. Each rank has the one that comes nearest to its bound at each
    /// site, and all that are beyond theirs.
    pub measurements: Vec<Measurement>,
    /// Why the audit could not be finished.
    pub unfinished: Option<String>,
    /// For each block of experts, those that none of its tokens went to.
    pub unreached: Vec<(Site, Vec<usize>)>,
    pub sums_checked: usize,
    pub logits_checked: usize,
    /// The choices whose logits were recorded, if the request's settings are known.
    pub choices: Vec<MeasuredChoice>,
}

/// All that an audit adds to a recording, so that it can be judged again without the checkpoint.
#[derive(Default, Serialize, Deserialize)]
pub struct Audit {
    pub recording: PathBuf,
    pub replica: PathBuf,
    /// Whether the folder of all replicas was asked for, so that none may be missing.
    #[serde(default)]
    pub needs_all_replicas: bool,
    /// It has one part in this many of the chance of a false alarm.
    pub weight: usize,
    /// The digest of each of the recording's journals, as they were then.
    pub journals: Vec<Digest>,
    /// The names of the requests that were asked for, or none for all.
    pub cases: Vec<String>,
    pub precision: Option<Precision>,
    /// The checkpoint as the user knows it, and how many sites it has.
    pub model: String,
    pub sites: usize,
    pub notes: Vec<String>,
    /// One for each request. There are none if the run could not be measured.
    pub requests: Vec<RequestAudit>,
}

/// The file, which has an audit for each recording in a folder.
#[derive(Serialize, Deserialize)]
pub struct Audits {
    schema: u32,
    recordings: Vec<Audit>,
}

impl Audits {
    /// The file has no token ids. It is private all the same, since it has each token's odds.
    pub fn write(recordings: Vec<Audit>, folder: &Path) -> Result<()> {
        let json = serde_json::to_vec(&Self { schema: SCHEMA, recordings })?;
        files::write_private(&folder.join(FILE), &json)
    }

    pub fn read(folder: &Path) -> Result<Vec<Audit>> {
        let path = folder.join(FILE);
        let text = files::decode(&files::read_bytes(&path, usize::MAX)?);
        let all = text.and_then(|it| files::parse_versioned::<Self>(&it, SCHEMA));
        Ok(all.context(path.display().to_string())?.recordings)
    }
}
