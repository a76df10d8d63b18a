//! One thing that is wrong, and where. It is defined here because a run folder stores findings.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tpgate_base::ids::{Layer, Op, Rank, Site};

use super::Check;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub check: Check,
    pub case: Option<String>,
    /// In order.
    pub ranks: Vec<Rank>,
    pub layer: Option<Layer>,
    pub op: Option<Op>,
    pub chunk: Option<usize>,
    pub token_index: Option<usize>,
    /// The cause on the first line, and the evidence on the others. Users' text in it has been
    /// through `text::printable`.
    pub message: String,
}

impl Finding {
    pub fn new(check: Check, ranks: impl IntoIterator<Item = Rank>, message: String) -> Self {
        let mut ranks: Vec<Rank> = ranks.into_iter().collect();
        ranks.sort();
        ranks.dedup();
        Self {
            check,
            case: None,
            ranks,
            layer: None,
            op: None,
            chunk: None,
            token_index: None,
            message,
        }
    }

    pub fn at(self, site: Site) -> Self {
        Self { layer: site.layer, op: Some(site.op), ..self }
    }

    pub fn site(&self) -> Option<Site> {
        Some(Site { layer: self.layer, op: self.op? })
    }

    pub fn cause(&self) -> &str {
        self.message.lines().next().unwrap_or_default()
    }
}
