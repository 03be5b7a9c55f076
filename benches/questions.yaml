# Questions about the tickets in tickets.csv, which are model-written and model-labelled.
# Each question's name is the column with that question's labels.
topic:
  type: choice
  instructions: What is the ticket about?
  criteria:
    payment: Charges, cards, invoices, prices or vouchers
    delivery: Shipping, tracking, or a late or lost parcel
    account: Signing in, profile details, emails or privacy
    product: An item's quality, size, features or use
refund:
  type: noul
  instructions: Does the customer ask for money back?
mood:
  type: choice
  instructions: What is the customer's mood?
  criteria:
    calm: null
    angry: null
