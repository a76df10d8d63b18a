//! Finds the files that belong to a case by its name: its golden and its thresholds. A file that
//! belongs to no case is refused, because its owner believes that it is being checked.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};
use serde_json::Value;
use strum::VariantArray;
use tpgate_base::{files, text};

use super::Manifest;

#[derive(Clone, Copy, strum::AsRefStr, VariantArray)]
pub enum CaseFile {
    #[strum(serialize = "goldens")]
    Golden,
    #[strum(serialize = "thresholds")]
    Thresholds,
}

/// The names that a case's file may have: the case's own, and that name percent-encoded.
fn file_names(case: &str) -> impl Iterator<Item = String> {
    let plain = (!case.contains('/')).then(|| case.to_owned());
    plain.into_iter().chain([text::word(case)]).map(|name| name + ".json")
}

impl CaseFile {
    /// The folders of such files that a manifest uses: one in its own folder, and one beside that.
    fn folders(self, manifest: &Path) -> [PathBuf; 2] {
        let name = self.as_ref();
        [manifest.with_file_name(name), manifest.with_file_name(format!("../{name}"))]
    }

    pub fn find(self, manifest: &Path, case: &str) -> Option<PathBuf> {
        let folders = self.folders(manifest);
        let mut files =
            folders.iter().flat_map(|folder| file_names(case).map(|name| folder.join(name)));
        files.find(|file| file.symlink_metadata().is_ok())
    }
}

/// The paths in a folder, without the hidden ones.
fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    all.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")).map(|it| it.path())
}

fn name_of(file: &Path) -> String {
    file.file_name().unwrap_or_default().to_string_lossy().into()
}

/// The cases of every manifest that can use `folder`, whether or not it is in this run. Only their
/// names are read, so that a manifest with a mistake in it still accounts for its files. They are not
/// known if one of the manifests is not even JSON.
fn cases_that_can_use(folder: &Path) -> Option<Vec<String>> {
    let beside =
        entries(folder.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new(".")));
    let is_case_folder =
        |path: &Path| CaseFile::VARIANTS.iter().any(|kind| path.ends_with(kind.as_ref()));
    let candidates = beside
        .filter(|path| !is_case_folder(path))
        .flat_map(|path| entries(&path).chain([path]))
        .filter(|path| name_of(path).to_lowercase().ends_with(".json"));
    let names_in = |manifest: Value| -> Vec<String> {
        let cases = manifest["testcases"].as_array().into_iter().flatten();
        cases.filter_map(|case| Some(case["name"].as_str()?.to_owned())).collect()
    };
    let texts = candidates.filter_map(|path| files::read_text(&path).ok());
    let manifests =
        texts.filter(|text| text.contains("testcases")).map(|text| files::parse_json(&text).ok());
    Some(manifests.collect::<Option<Vec<Value>>>()?.into_iter().flat_map(names_in).collect())
}

/// The files in a folder that look like a case's. A backup such as `a.json.bak` counts only if
/// there is no `a.json` beside it.
fn files_in(folder: &Path) -> BTreeSet<String> {
    let all: BTreeSet<String> = entries(folder).map(|path| name_of(&path)).collect();
    let counts = |name: &&String| match name.to_ascii_lowercase().rfind(".json") {
        Some(at) => name[at..] == *".json" || !all.contains(&format!("{}.json", &name[..at])),
        None => false,
    };
    all.iter().filter(counts).cloned().collect()
}

pub fn refuse_unused(manifests: &[Manifest]) -> Result<()> {
    // For each folder, the path by which it was first reached and the files that are not used yet.
    let mut unused = BTreeMap::new();
    for manifest in manifests {
        let Some(path) = &manifest.path else { continue };
        for folder in CaseFile::VARIANTS.iter().flat_map(|kind| kind.folders(path)) {
            let Ok(real) = folder.canonicalize() else { continue };
            let (_, files) =
                unused.entry(real).or_insert_with(|| (folder.clone(), files_in(&folder)));
            for name in manifest.testcases.iter().flat_map(|case| file_names(&case.name)) {
                files.remove(&name);
            }
        }
    }
    for (folder, mut files) in unused.into_values().filter(|(_, files)| !files.is_empty()) {
        let Some(cases) = cases_that_can_use(&folder) else { continue };
        for name in cases.iter().flat_map(|case| file_names(case)) {
            files.remove(&name);
        }
        if let Some(file) = files.first() {
            bail!(
                "{}: no manifest beside this folder has a case of that name, so the file checks \
                 nothing; rename it to <case>.json, or remove it",
                folder.join(file).display()
            );
        }
    }
    Ok(())
}
