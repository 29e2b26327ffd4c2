"""Reading a report in Chromium."""

from pathlib import Path


class Tab:
    """A page that notes every error and dialog, and every request that is not to `home`, which it refuses."""

    def __init__(self, browser, home):
        self.page, self.faults = browser.new_page(viewport={"width": 1280, "height": 900}), []
        self.page.on("console", lambda message: message.type == "error" and self.faults.append(message.text))
        self.page.on("pageerror", lambda error: self.faults.append(str(error)))
        self.page.on("dialog", lambda dialog: (self.faults.append(dialog.message), dialog.dismiss()))
        self.page.route(
            lambda url: not url.startswith((home, "blob:")), lambda r: (self.faults.append(r.request.url), r.abort())
        )

    def open(self, address):
        self.page.goto(address)
        return self.drawn()

    def drawn(self):
        """For each figure, how many lines, points and heat maps it shows."""
        self.page.wait_for_selector("body[data-drawn]")
        figures = self.page.locator("figure").all()
        return {
            f.get_attribute("data-name"): f.locator(".trace .js-line, .trace .point, .hm image").count()
            for f in figures
        }

    def traces(self, name):
        return self.page.locator(f"figure[data-name='{name}'] .chart").evaluate("chart => chart.data")

    def saved(self, name, form="SVG"):
        """The file that a figure's button gives."""
        with self.page.expect_download() as download:
            self.page.locator(f"figure[data-name='{name}']").get_by_text(form).click()
        download.value.save_as(download.value.suggested_filename)
        return Path(download.value.suggested_filename)

    def overprinted(self, name):
        """The labels of a figure's axes, and above it, that run into the next."""
        script = """figure => [".xtick text", ".ytick text", ".annotation-text"].flatMap(kind => {
            const all = [...figure.querySelectorAll(kind)].map(one => [one.textContent, one.getBoundingClientRect()]);
            const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom - 2 && b.top < a.bottom - 2;
            return all.filter(([, box], at) => at && meet(box, all[at - 1][1])).map(([text]) => text);
        })"""
        return self.page.locator(f"figure[data-name='{name}']").evaluate(script)


def address(path):
    return Path(path).absolute().as_uri()
