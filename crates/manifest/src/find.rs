//! Which files a folder of manifests stands for.

use std::{
    collections::HashSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use super::family_notes;

/// The JSON files under a folder, in order of name, without goldens and thresholds.
fn walk(folder: &Path, visited: &mut HashSet<PathBuf>) -> Result<Vec<PathBuf>> {
    let cannot = || format!("{}: cannot list it", folder.display());
    // Links may lead back to a folder that has been listed.
    if !visited.insert(folder.canonicalize().with_context(cannot)?) {
        return Ok(Vec::new());
    }
    let entries =
        fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<PathBuf> = entries.with_context(cannot)?;
    entries.sort();
    let mut found = Vec::new();
    for path in entries {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        if name.starts_with('.') || ["goldens", "thresholds"].contains(&&*name) {
            continue;
        }
        // A checkpoint or a run folder may be kept among the manifests.
        let foreign = ["config.json", "run.json"].iter().any(|file| path.join(file).exists());
        match path.is_dir() {
            true if !foreign => found.extend(walk(&path, visited)?),
            false if name.ends_with(".json") => found.push(path),
            _ => {}
        }
    }
    Ok(found)
}

fn is_notes(path: &Path) -> bool {
    path.ends_with(family_notes::FILE)
}

/// The manifests that `paths` stand for, once each.
pub fn find(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for path in paths {
        let mut own =
            if path.is_dir() { walk(path, &mut HashSet::new())? } else { vec![path.clone()] };
        // A shell's `*.json` names the notes too.
        own.retain(|file| !is_notes(file));
        ensure!(
            !own.is_empty() || (is_notes(path) && paths.len() > 1),
            "{}: holds no manifests (*.json)",
            path.display()
        );
        found.extend(own);
    }
    let mut seen = HashSet::new();
    found.retain(|path| seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())));
    Ok(found)
}

/// Every `family.json` under a folder, whether or not a manifest is left beside it.
pub fn find_notes(folder: &Path) -> Result<Vec<PathBuf>> {
    Ok(walk(folder, &mut HashSet::new())?.into_iter().filter(|file| is_notes(file)).collect())
}
