//! Finds the manifests among the files and folders given on the command line.

use std::{
    collections::HashSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use super::family_notes;

/// Lists the JSON files under a folder, sorted by name. Goldens and thresholds are left out.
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
        let is_checkpoint_or_run =
            ["config.json", "run.json"].iter().any(|file| path.join(file).exists());
        match path.is_dir() {
            true if !is_checkpoint_or_run => found.extend(walk(&path, visited)?),
            false if name.ends_with(".json") => found.push(path),
            _ => {}
        }
    }
    Ok(found)
}

fn is_notes(path: &Path) -> bool {
    path.ends_with(family_notes::FILE)
}

/// Lists the manifests that `paths` name or contain, without duplicates.
pub fn find(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for path in paths {
        let mut files =
            if path.is_dir() { walk(path, &mut HashSet::new())? } else { vec![path.clone()] };
        // A shell glob such as `*.json` also matches `family.json`, which is not a manifest.
        files.retain(|file| !is_notes(file));
        ensure!(
            !files.is_empty() || (is_notes(path) && paths.len() > 1),
            "{}: holds no manifests (*.json)",
            path.display()
        );
        found.extend(files);
    }
    let mut seen = HashSet::new();
    found.retain(|path| seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())));
    Ok(found)
}

/// Lists every `family.json` under a folder, even one that has no manifest beside it.
pub fn find_notes(folder: &Path) -> Result<Vec<PathBuf>> {
    Ok(walk(folder, &mut HashSet::new())?.into_iter().filter(|file| is_notes(file)).collect())
}
