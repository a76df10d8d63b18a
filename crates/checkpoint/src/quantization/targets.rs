//! The modules that a scheme applies to.

use std::collections::BTreeSet;

use regex::Regex;

#[derive(Clone, Debug, Default)]
pub struct Targets {
    pub paths: BTreeSet<String>,
    patterns: Vec<Regex>,
    /// Whether it may apply to any module, as a scheme for the class `Linear` does.
    is_general: bool,
}

/// How a module is among some targets. The first has precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Match {
    Path,
    Pattern,
    General,
    Other,
}

impl Targets {
    pub fn all() -> Self {
        Self { is_general: true, ..Self::default() }
    }

    /// Adds one of Python's patterns. One that only Python can read may apply to any module.
    pub fn add_pattern(&mut self, pattern: &str) {
        match Regex::new(pattern) {
            Ok(pattern) => self.patterns.push(pattern),
            Err(_) => self.is_general = true,
        }
    }

    /// Each is a module's path, a class, or a pattern for the start of a path after `re:`.
    pub fn of_compressed_tensors(listed: Vec<String>) -> Self {
        let mut targets = Self { is_general: listed.is_empty(), ..Self::default() };
        for target in listed {
            match target.strip_prefix("re:") {
                Some(pattern) => targets.add_pattern(&format!("^(?:{pattern})")),
                None if target.starts_with(char::is_uppercase) => targets.is_general = true,
                None => drop(targets.paths.insert(target)),
            }
        }
        targets
    }

    pub fn of(&self, module: &str) -> Match {
        match self.is_general {
            _ if self.paths.contains(module) => Match::Path,
            _ if self.patterns.iter().any(|it| it.is_match(module)) => Match::Pattern,
            true => Match::General,
            false => Match::Other,
        }
    }
}
