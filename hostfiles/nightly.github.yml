# Copy this to .github/workflows/. The runner needs four GPUs, and tpgate on its PATH.
# If you have other runners too, add a label of your own to `runs-on`.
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
    runs-on: [self-hosted, linux]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      # The history is kept outside the workspace, which the checkout cleans.
      - name: Run the nightly tier
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: |
          touch "$RUNNER_TEMP/started"
          tpgate-launch nightly manifests --backend cuda --worlds 1,2,4 \
            --out "$HOME/tpgate-nights" --deadline 3.8h --keep 14
      # A night that never began has no folder, and one that was killed has no summary.
      - name: Publish the summary
        if: always()
        run: |
          night=$(find "$HOME/tpgate-nights" -mindepth 2 -maxdepth 2 -name night.json \
            -newer "$RUNNER_TEMP/started" -printf '%h\n' | sort | tail -n 1) || true
          if [ -n "$night" ]; then cp -r "$night" "$RUNNER_TEMP/night"; fi
          if [ -f "$RUNNER_TEMP/night/summary.md" ]; then
            cat "$RUNNER_TEMP/night/summary.md" >>"$GITHUB_STEP_SUMMARY"
          else
            echo "## tpgate: the night ended without a verdict" >>"$GITHUB_STEP_SUMMARY"
            exit 1
          fi
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: night
          path: ${{ runner.temp }}/night
