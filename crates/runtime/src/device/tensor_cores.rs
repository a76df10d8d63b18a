//! Decides what a failed self-test of attention on tensor cores means: a bad GPU, or a bug in tpgate.

use std::{env, sync::Arc};

use anyhow::{Context, Result};
use tpgate_kernels::cuda::{Gpu, SelfTest};

/// If this variable is 0, attention stays off the tensor cores.
const SWITCH: &str = "TPGATE_TENSOR_CORE_ATTENTION";

/// The GPU's model, and the result of its self-test if it had one.
pub type Tested = (String, Option<SelfTest>);

#[derive(Debug, PartialEq)]
pub enum Diagnosis {
    BadGpu(String),
    OwnBug(String),
}

pub fn test(gpu: &Arc<Gpu>) -> Result<Tested> {
    if env::var(SWITCH).is_ok_and(|value| value == "0") {
        gpu.disable_tensor_core_attention();
    }
    let result = gpu.has_tensor_core_attention().then(|| SelfTest::run(gpu)).transpose();
    let result = result.with_context(|| {
        format!(
            "the self-test of tpgate's attention kernel did not finish, which may be a bug in \
             tpgate; {SWITCH}=0 does without that kernel"
        )
    })?;
    Ok((format!("{:?}", gpu.facts), result))
}

/// A GPU is blamed only on evidence that does not depend on the new kernel being right: cuBLAS is
/// wrong on it too, or the same code gave the right answer on another GPU of its model.
pub fn diagnose((model, result): &Tested, all: &[Tested]) -> Option<Diagnosis> {
    let blame =
        |why: String| Diagnosis::BadGpu(format!("this GPU's tensor cores are wrong: {why}"));
    Some(match result.as_ref()? {
        SelfTest::Passed => return None,
        SelfTest::TensorCoresWrong(why) => blame(why.clone()),
        SelfTest::AttentionDiffers(why)
            if all.contains(&(model.clone(), Some(SelfTest::Passed))) =>
        {
            blame(format!("{why}; another GPU of the same model gets it right"))
        }
        SelfTest::AttentionDiffers(why) => Diagnosis::OwnBug(format!(
            "tpgate's attention kernel for tensor cores failed its self-test ({why}). This is a bug \
             in tpgate and no rank's fault; the kernel for CUDA cores was used instead"
        )),
    })
}
