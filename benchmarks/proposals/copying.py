"""Model-written prompts whose answers repeat them: code edits and quotations."""

_INVENTORY = """class Inventory:
    def __init__(self):
        self.items = {}

    def add(self, name, count):
        if count <= 0:
            raise ValueError("count must be positive")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        if self.items.get(name, 0) < count:
            raise KeyError(f"not enough of {name}")
        self.items[name] -= count
        if self.items[name] == 0:
            del self.items[name]

    def total(self):
        return sum(self.items.values())"""

_SCORES = """def read_scores(path):
    scores = {}
    with open(path, encoding="utf-8") as file:
        for line in file:
            if not line.strip() or line.startswith("#"):
                continue
            team, value = line.rsplit(",", 1)
            scores.setdefault(team.strip(), []).append(float(value))
    means = {team: sum(values) / len(values) for team, values in scores.items()}
    return sorted(means.items(), key=lambda pair: pair[1], reverse=True)"""

_RETRY = """async function fetchWithRetry(url, attempts = 3) {
  let lastError;
  for (let i = 0; i < attempts; i++) {
    try {
      const response = await fetch(url);
      if (!response.ok) {
        throw new Error(`Request failed with status ${response.status}`);
      }
      return await response.json();
    } catch (error) {
      lastError = error;
      await new Promise((resolve) => setTimeout(resolve, 200 * (i + 1)));
    }
  }
  throw lastError;
}"""

_ORDERS = """SELECT customers.region, products.category, SUM(order_lines.quantity) AS units
FROM orders
JOIN customers ON customers.id = orders.customer_id
JOIN order_lines ON order_lines.order_id = orders.id
JOIN products ON products.id = order_lines.product_id
WHERE orders.status = 'shipped' AND orders.placed_at >= '2023-01-01'
GROUP BY customers.region, products.category
HAVING SUM(order_lines.quantity) > 100
ORDER BY units DESC;"""

_NOTICE = (
    "The reading room will be closed from Monday to Thursday while the heating is replaced. Books that fall "
    "due in that week may be returned throgh the slot beside the main door, and no fines will be charged. "
    "Reservations will be held for seven more days. The childrens story hour moves to the town hall, where "
    "it starts at the usual time. We are sorry for the trouble, and look forward to a warmer winter."
)

_TERMS = (
    "1. Delivery. Orders are sent within three working days, and the buyer receives a tracking number.\n"
    "2. Returns. Goods may be returned within thirty days of delivery if they are unused and in their "
    "original packing. The buyer pays for the return unless the goods were faulty or were sent in error. "
    "Refunds are made to the original means of payment within two weeks of the goods arriving at our "
    "warehouse.\n3. Warranty. All tools are covered for two years against faults in materials."
)

PROMPTS = (
    f"Rename the class to Stock, and show the whole code.\n\n```python\n{_INVENTORY}\n```",
    f"Add type hints to this function, and show the whole code.\n\n```python\n{_SCORES}\n```",
    f"Change the default number of attempts to 5, and show the whole code.\n\n```javascript\n{_RETRY}\n```",
    f"Change the year to 2024, and show the whole query.\n\n```sql\n{_ORDERS}\n```",
    f"Correct the spelling in this notice, and change nothing else.\n\n{_NOTICE}",
    f"Quote the clause on returns word for word.\n\n{_TERMS}",
)
