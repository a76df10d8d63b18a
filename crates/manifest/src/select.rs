//! Reads the manifests of a run, and picks the cases that its flags ask for.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail, ensure};

use super::{Case, Manifest, Tier, case_files, find};

/// Reads the manifests that `paths` name or contain. It refuses a golden or a threshold file beside
/// them that belongs to no case.
pub fn load_all(paths: &[PathBuf]) -> Result<Vec<Manifest>> {
    let manifests: Vec<Manifest> =
        find(paths)?.iter().map(|path| Manifest::load(path)).collect::<Result<_>>()?;
    case_files::refuse_unused(&manifests)?;
    Ok(manifests)
}

/// Like [`load_all`], but a file that cannot be read does not keep the others from running. It gives
/// a manifest that has [`Manifest::unreadable`] and one case, which is named after the file.
pub fn load_each(paths: &[PathBuf]) -> Result<Vec<Manifest>> {
    let stand_in = |path: &Path, error: anyhow::Error| Manifest {
        name: path.file_stem().unwrap_or_default().to_string_lossy().into(),
        testcases: vec![Case { name: path.display().to_string(), ..Case::default() }],
        path: Some(path.to_owned()),
        unreadable: Some(format!("{error:#}")),
        ..Manifest::default()
    };
    let load = |path: &PathBuf| Manifest::load(path).unwrap_or_else(|error| stand_in(path, error));
    let manifests: Vec<Manifest> = find(paths)?.iter().map(load).collect();
    if manifests.iter().all(|manifest| manifest.unreadable.is_some()) {
        refuse_unreadable(&manifests)?;
    }
    case_files::refuse_unused(&manifests)?;
    Ok(manifests)
}

fn refuse_unreadable(manifests: &[Manifest]) -> Result<()> {
    manifests.iter().find_map(|it| it.unreadable.as_ref()).map_or(Ok(()), |why| bail!("{why}"))
}

/// Keeps the cases that `names` and `tier` select, and drops any manifest that has no case left. One
/// that is unreadable always stays, since nothing shows that its cases are not wanted.
pub fn select(
    mut manifests: Vec<Manifest>,
    names: &[String],
    tier: Option<Tier>,
) -> Result<Vec<Manifest>> {
    let known =
        || manifests.iter().flat_map(|manifest| &manifest.testcases).map(|case| case.name.as_str());
    if let Some(name) = names.iter().find(|name| !known().any(|case| case == *name)) {
        refuse_unreadable(&manifests)?;
        bail!(
            "--case {name:?} selects nothing; {}",
            tpgate_base::text::suggest_name(name, known())
        );
    }
    let mut manifest_of_case = BTreeMap::new();
    for manifest in manifests.iter_mut().filter(|manifest| manifest.unreadable.is_none()) {
        manifest.testcases.retain(|case| {
            (names.is_empty() || names.contains(&case.name))
                && (case.premerge || tier != Some(Tier::Premerge))
        });
        for case in &manifest.testcases {
            if let Some(first) = manifest_of_case.insert(case.name.clone(), manifest.label()) {
                bail!(
                    "{}: case `name` {:?} is also used in {first}; rename one",
                    manifest.label(),
                    case.name
                );
            }
        }
    }
    manifests.retain(|manifest| !manifest.testcases.is_empty());
    ensure!(!manifests.is_empty(), "--tier premerge selects no case; set `premerge` on one");
    Ok(manifests)
}
