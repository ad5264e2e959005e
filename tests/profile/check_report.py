"""report.html, in headless Chromium."""

import unittest

from browser import Browser
from profiling import HOSTILE, Case, write_chain

CANVAS = "#timelines canvas"


class Report(Case):
    @classmethod
    def setUpClass(cls):
        cls.browser = Browser()
        cls.addClassCleanup(cls.browser.close)

    def open(self):
        self.path = self.folder / "out/report.html"
        self.browser.open(self.path)

    def tearDown(self):
        self.assertEqual(self.browser.complaints(), [])
        self.assertEqual(self.browser.requests(), [self.path.resolve().as_uri()])

    def text(self, selector):
        return self.browser.evaluate(
            f"[...document.querySelectorAll('{selector}')].map((node) => node.innerText)"
        )

    def hover(self, selector, across, down):
        self.browser.mouse("mouseMoved", self.browser.point_in(selector, across, down))
        return self.browser.evaluate("tooltip.hidden ? '' : tooltip.innerText")

    def picture(self):
        return self.browser.evaluate(f"document.querySelector('{CANVAS}').toDataURL()")

    def test_one_device(self):
        profile = self.train("", "mlp")
        self.open()
        self.assertEqual(self.text("h1"), ["mlp"])
        self.assertEqual(len(self.text(CANVAS)), 3)
        slowest = max(profile["layers"], key=lambda layer: layer["step_ms"])
        self.assertEqual(self.text("#layers td:first-child")[0], slowest["name"])
        self.browser.click("#layers th button")
        names = [layer["name"] for layer in profile["layers"]]
        self.assertEqual(self.text("#layers td:first-child"), sorted(names))
        self.assertIn("Compute", self.hover("#devices .stack", 0.5, 0.5))

    def test_hover_and_zoom(self):
        self.profile("schedule gpipe --devices 2 --micro-batches 2")
        self.open()
        # Device 0 runs F0 F1, waits until 5 ms, and runs B0 B1 until 9 ms.
        self.assertIn("Forward of micro-batch 0", self.hover(CANVAS, 0.1, 0.2))
        self.assertIn("Bubble\n3 ms, from 2 ms", self.hover(CANVAS, 0.45, 0.2))
        self.assertIn("Backward of micro-batch 1", self.hover(CANVAS, 0.9, 0.2))
        whole = self.picture()
        self.browser.mouse("mouseWheel", self.browser.point_in(CANVAS, 0.95, 0.2), deltaX=0, deltaY=-400)
        self.assertNotEqual(self.picture(), whole)
        self.assertIn("Backward of micro-batch 0", self.hover(CANVAS, 0.1, 0.2))
        self.browser.click("#zoom-reset")
        self.assertEqual(self.picture(), whole)
        self.browser.click("#show-critical")
        self.assertNotEqual(self.picture(), whole)

    def test_32_devices_by_256_micro_batches(self):
        model = "mlp:layers=32,width=16"
        self.profile(
            f"train {model} --data synthetic --steps 2 --devices 32 --accumulate 256 --micro-batch 1"
        )
        self.open()
        self.assertEqual(len(self.text("#devices .stack")), 32)
        self.assertRegex(self.hover(CANVAS, 0.5, 0.5), r"on device 1\d")

    def test_1472_tiles(self):
        profile = self.profile("plan mlp --target ipu-mk2 --tile-memory 8K", status=2)
        self.open()
        self.assertEqual(len(profile["target"]["devices"][0]["tile_bytes"]), 1472)
        self.assertEqual(self.text("#findings h3")[0], profile["findings"][0]["title"])
        self.assertIn("Tile 0\n", self.hover("#memory canvas", 0.005, 0.01))
        self.assertIn("on the device", self.hover("#memory > :nth-child(3) canvas", 0.5, 0.5))

    def search(self, words):
        self.browser.evaluate(f"search.value = '{words}'; search.dispatchEvent(new Event('input'))")

    def test_what_is_alike_is_grouped_and_can_be_found(self):
        model = "gpt:layers=16,width=32,heads=2,context=16"
        split = ",".join(f"blocks.{block}" for block in range(1, 16))
        layout = "--devices 16 --replicas 8 --accumulate 16 --micro-batch 1"
        profile = self.profile(f"plan {model} --target ipu-mk2 {layout} --split {split}")
        self.open()
        self.assertAlmostEqual(
            profile["tokens_per_second"] * profile["step_ms"] / 1000, 8 * 16 * 16, delta=0.01
        )
        self.assertIn("tokens a second", self.text("#figures dt"))
        self.assertIn("of peak FLOP/s", self.text("#figures dt"))
        self.assertIn("devices 1\u201314, 8 replicas", self.text("#devices > span"))
        self.assertIn("blocks.{0\u201315}.up", self.text("#layers td:first-child"))
        self.assertIn("on device 0, at", self.hover("#occupancy canvas", 0.5, 0.5))
        whole = self.picture()
        self.search("blocks.1 up")
        self.assertEqual(self.text("#layers td:first-child"), ["blocks.1.up"])
        self.assertNotEqual(self.picture(), whole)
        self.search("")
        self.browser.click("#group")
        self.assertEqual(len(self.text("#devices .stack")), 128)
        self.assertEqual(len(self.text("#layers tbody tr")), len(profile["layers"]))

    def test_long_names_keep_what_tells_them_apart(self):
        names = [
            f"model.language_model.decoder.{part}.feed_forward_network.projection"
            for part in ("left", "right")
        ]
        write_chain(self.folder / "chain.onnx", names)
        self.profile("plan chain.onnx --loss mse --target ipu-mk2 --micro-batch 4")
        self.open()
        shown = self.text("#layers td:first-child")
        for part in ("left", "right"):
            self.assertTrue(any(part in name and len(name) <= 44 for name in shown), shown)

    def test_a_hostile_name_stays_text(self):
        self.profile_hostile()
        self.open()
        self.assertIn(HOSTILE, self.text("#layers td:first-child"))
        self.assertEqual(self.text("b"), [])


if __name__ == "__main__":
    unittest.main()
