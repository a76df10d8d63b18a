# Copy this to .github/workflows/. The runner needs four GPUs, and tpgate on its PATH.
name: tpgate nightly
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
concurrency: tpgate-nightly
permissions:
  contents: read

jobs:
  night:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      # The history is kept outside the workspace, which the checkout cleans.
      - name: Run the nightly tier
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: >
          tpgate-launch nightly manifests --backend cuda --worlds 1,2,4
          --out "$HOME/tpgate-nights" --deadline 3.8h --keep 14
      - name: Publish the summary
        if: always()
        run: |
          night=$(find "$HOME/tpgate-nights" -mindepth 2 -maxdepth 2 -name summary.md -newer .git/HEAD)
          cat "$night" >>"$GITHUB_STEP_SUMMARY"
          cp -r "$(dirname "$night")" night
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: night
          path: night
